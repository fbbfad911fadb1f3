"""Where tasks run: the dispatcher, and the Ray and local executors behind one interface."""
