//! The one TLS provider.

use std::sync::{Arc, LazyLock};

use rustls::{NamedGroup, crypto::CryptoProvider};

/// It is also made the process's default, which is where kube looks.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but kube and rcgen use it, and one provider is enough"
)]
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        let mut provider = rustls::crypto::ring::default_provider();
        // P-384 would come first, and costs the API server several times as much for each sidecar that connects.
        provider.kx_groups.sort_by_key(|group| group.name() != NamedGroup::X25519);
        provider.clone().install_default().ok();
        Arc::new(provider)
    });
    PROVIDER.clone()
}
