"""Making checked ONNX files, and running what they were made from."""
