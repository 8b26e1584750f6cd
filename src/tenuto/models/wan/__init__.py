"""The parts of Wan 2.1 that the robot policy and the video generator share."""
