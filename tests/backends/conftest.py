from tests.backends.driving import patient_and_fresh_couriers  # noqa: F401
