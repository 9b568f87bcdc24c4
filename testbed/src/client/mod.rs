//! A client that times what it receives.
