"""One answer: its baseline, epoch, memory and interval."""
