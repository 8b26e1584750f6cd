"""What a decoder keeps of what it has read: pages, recurrent state beside them, or nothing."""
