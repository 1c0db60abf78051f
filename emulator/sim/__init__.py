"""The discrete-event simulation: threads, streams, shared resources, memory and the critical path."""
