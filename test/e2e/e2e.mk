# Programs that the end-to-end tests run in a guest.
SETUP += $(STAGE)/test/e2e/posixsuite
