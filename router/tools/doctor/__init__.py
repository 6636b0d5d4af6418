"""The checks of `warmroute doctor`. They see a fleet only through its HTTP routes, as an operator does."""
