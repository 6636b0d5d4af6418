"""Commands that use a router, and that no serving code imports: the simulator, the doctor and the demo."""
