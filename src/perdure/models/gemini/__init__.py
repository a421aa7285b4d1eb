"""Google's generateContent protocol."""
