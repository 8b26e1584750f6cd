"""Robots' WebSockets, which speak OpenPI."""
