"""An embedded server that speaks TF Serving's REST and gRPC."""
