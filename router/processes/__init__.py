"""One router as several processes: serving processes do HTTP and tokenize, and their supervisor has the dispatcher."""
