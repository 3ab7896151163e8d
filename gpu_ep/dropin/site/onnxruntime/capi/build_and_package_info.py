package_name = "gpu-ep"
