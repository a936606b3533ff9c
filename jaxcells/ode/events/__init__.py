"""What interrupts a smooth solution: events, jumps, and switches in f."""
