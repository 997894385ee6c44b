apiVersion: v2
name: roundel
description: One training run, as a driver and its workers
version: 0.1.0
appVersion: 0.1.0
# The workers are an indexed Job.
kubeVersion: ">=1.24.0-0"
