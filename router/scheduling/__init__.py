"""Where a request goes. Pure: time and randomness are passed in."""
