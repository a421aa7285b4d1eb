"""What every run needs: its log, inbox, live events and scope. It knows no model and no workflow."""
