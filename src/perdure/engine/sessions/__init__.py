"""Who works on a session, and when. It knows programs only by their protocol."""
