"""Which request goes to which server, when, and who is to blame if it fails."""
