"""What all ops share. Nothing here knows a particular op."""
