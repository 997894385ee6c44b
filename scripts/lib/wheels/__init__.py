"""Makes the wheels that users install from the one that the build leaves."""
