"""The command line, in a file per command. The benchmark suite shares its timing and its inputs."""
