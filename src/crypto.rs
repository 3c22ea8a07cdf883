//! The cryptography behind TLS.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;

/// Named outright, since the process-wide default is the application's to choose.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but builds anywhere")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}
