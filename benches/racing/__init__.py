"""The benchmark harness behind `benches/race`, which measures FerryMQ and other brokers."""
