"""MLflow. Nothing here imports it before the user has."""
