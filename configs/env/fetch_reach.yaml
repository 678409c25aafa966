id: gymnasium_robotics:FetchReach-v4
