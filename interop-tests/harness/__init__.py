"""The test harness: it runs the broker process and wraps stock clients in one interface."""
