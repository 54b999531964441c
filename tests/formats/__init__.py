"""The script behind the manual's table of formats. The tests of formats are in tests/loader/formats."""
