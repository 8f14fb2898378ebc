"""Running a scenario: a package for each kind of workload."""
