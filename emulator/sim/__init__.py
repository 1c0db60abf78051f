"""The discrete-event simulation: host threads, the GIL, streams, links and the critical path."""
