"""Images, video and audio as people save them, decoded into plain arrays."""
