//! The allocator's certificate and the clients that it trusts, both kept current from their Secrets.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use k8s_openapi::api::core::v1::Secret;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    DigitallySignedStruct, DistinguishedName, RootCertStore, ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};
use serde_json::json;
use tokio::{sync::watch, time::Instant};
use tracing::{info, warn};
use x509_parser::parse_x509_certificate;

use crate::{
    api::Key,
    cluster::{Cluster, Fault},
    crypto,
};

pub const SERVICE: &str = "flattop-allocator";
const SERVER_SECRET: &str = "flattop-allocator-tls";
const CLIENT_SECRET: &str = "flattop-allocator-client-ca";
const RECHECK_AFTER: Duration = Duration::from_secs(5);

type Certificates = Vec<CertificateDer<'static>>;

#[derive(Default)]
pub struct Tls {
    server: watch::Sender<Option<Arc<ServerConfig>>>,
    /// `None` until its Secret has been looked for.
    trusted: watch::Sender<Option<Arc<Certificates>>>,
}

impl Tls {
    pub async fn server_config(&self) -> Option<Arc<ServerConfig>> {
        // Or a good client would be turned away for good in the moment after an election.
        self.trusted.subscribe().wait_for(Option::is_some).await.ok()?;
        self.server.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }

    pub async fn follow(&self, cluster: &Cluster, namespace: &str) -> Infallible {
        let is_missing = watch::Sender::new(false);
        let server = cluster.follow_one(Key::new(namespace, SERVER_SECRET), |secret: Option<Secret>| {
            is_missing.send_replace(secret.is_none());
            match secret.as_ref().map(server_config) {
                Some(Ok(config)) => drop(self.server.send_replace(Some(Arc::new(config)))),
                Some(Err(error)) => warn!(secret = SERVER_SECRET, "keeping the last certificate: {error:#}"),
                None => {}
            }
        });
        let clients = cluster.follow_one(Key::new(namespace, CLIENT_SECRET), |secret: Option<Secret>| {
            self.trusted.send_replace(Some(Arc::new(secret.as_ref().map(trusted_clients).unwrap_or_default())));
        });
        let generate = async {
            while is_missing.subscribe().wait_for(|is_missing| *is_missing).await.is_ok() {
                if let Err(error) = generate(cluster, namespace).await {
                    warn!(secret = SERVER_SECRET, "cannot make a certificate: {error:#}");
                }
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        };
        futures::future::join3(server, clients, generate).await.0
    }
}

fn server_config(secret: &Secret) -> anyhow::Result<ServerConfig> {
    let entry =
        |name| secret.data.as_ref().and_then(|data| data.get(name)).with_context(|| format!("it has no {name}"));
    let chain = CertificateDer::pem_slice_iter(&entry("tls.crt")?.0).collect::<Result<_, _>>().context("tls.crt")?;
    let key = PrivateKeyDer::from_pem_slice(&entry("tls.key")?.0).context("tls.key")?;
    let verifier = Arc::new(AnyHolder(crypto::provider().signature_verification_algorithms));
    let config = ServerConfig::builder_with_provider(crypto::provider()).with_safe_default_protocol_versions()?;
    let mut config = config.with_client_cert_verifier(verifier).with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

fn trusted_clients(secret: &Secret) -> Certificates {
    let entries = secret.data.iter().flatten();
    let mut trusted = Vec::new();
    for (name, pem) in entries.filter(|(name, _)| matches!(name.rsplit_once('.'), Some((_, "crt" | "pem")))) {
        let found: Vec<_> = CertificateDer::pem_slice_iter(&pem.0).flatten().collect();
        if found.is_empty() {
            warn!(secret = CLIENT_SECRET, entry = name, "it holds no PEM certificate");
        }
        trusted.extend(found);
    }
    trusted
}

/// The authority's key is thrown away, so it can sign nothing but this one certificate.
async fn generate(cluster: &Cluster, namespace: &str) -> anyhow::Result<()> {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "flattop-allocator-ca");
    (authority.is_ca, authority.key_usages) =
        (IsCa::Ca(BasicConstraints::Constrained(0)), vec![KeyUsagePurpose::KeyCertSign]);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let in_cluster = ["", ".svc", ".svc.cluster.local"].map(|suffix| format!("{SERVICE}.{namespace}{suffix}"));
    let mut leaf =
        CertificateParams::new([&in_cluster[..], &[SERVICE, "localhost", "127.0.0.1"].map(String::from)].concat())?;
    leaf.distinguished_name.push(DnType::CommonName, SERVICE);
    (leaf.extended_key_usages, leaf.use_authority_key_identifier_extension) =
        (vec![ExtendedKeyUsagePurpose::ServerAuth], true);
    let key = KeyPair::generate()?;
    let data = json!({"tls.crt": leaf.signed_by(&key, &authority)?.pem(), "tls.key": key.serialize_pem(), "ca.crt": authority.pem()});
    let secret = json!({"metadata": {"name": SERVER_SECRET}, "type": "kubernetes.io/tls", "stringData": data});
    match cluster.create::<Secret>(namespace, &secret).await {
        Ok(_) => info!(secret = SERVER_SECRET, "made a certificate for the allocator"),
        Err(Fault::Exists(_)) => {}
        Err(fault) => return Err(fault.into()),
    }
    Ok(())
}

/// The other end of a connection. Trust is checked per request, so a withdrawn certificate stops working at once.
pub struct Peer {
    tls: Arc<Tls>,
    chain: Certificates,
    last_check: Mutex<Option<Check>>,
    is_welcome: AtomicBool,
}

struct Check {
    against: Arc<Certificates>,
    at: Instant,
    outcome: Result<(), String>,
}

impl Peer {
    pub fn new(tls: Arc<Tls>, chain: Certificates) -> Self {
        Self { tls, chain, last_check: Mutex::default(), is_welcome: AtomicBool::new(false) }
    }

    pub fn welcome(&self) {
        self.is_welcome.store(true, Ordering::Relaxed);
    }

    /// Whether a request on this connection has ever been authenticated.
    pub fn is_welcome(&self) -> bool {
        self.is_welcome.load(Ordering::Relaxed)
    }

    /// `None` if it showed no certificate.
    pub fn is_trusted(&self) -> Option<Result<(), String>> {
        let (own, intermediates) = self.chain.split_first()?;
        let trusted = self.tls.trusted.borrow().clone().unwrap_or_default();
        let mut check = self.last_check.lock();
        check.take_if(|check| !Arc::ptr_eq(&check.against, &trusted) || check.at.elapsed() > RECHECK_AFTER);
        let fresh = || {
            let outcome = verify(own, intermediates, &trusted).map_err(|error| error.to_string());
            Check { against: trusted.clone(), at: Instant::now(), outcome }
        };
        Some(check.get_or_insert_with(fresh).outcome.clone())
    }
}

fn verify(own: &CertificateDer, intermediates: &[CertificateDer], trusted: &Certificates) -> anyhow::Result<()> {
    anyhow::ensure!(!trusted.is_empty(), "the Secret {CLIENT_SECRET} lists no certificate");
    if trusted.iter().any(|listed| listed == own) {
        // `openssl req -x509` marks a self-signed certificate as an authority, which path validation refuses.
        let (_, certificate) = parse_x509_certificate(own)?;
        anyhow::ensure!(certificate.validity().is_valid(), "it has expired, or is not valid yet");
        let usage = certificate.extended_key_usage()?;
        anyhow::ensure!(
            usage.is_none_or(|usage| usage.value.any || usage.value.client_auth),
            "it is not for client authentication"
        );
        return Ok(());
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().cloned());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto::provider()).build()?;
    verifier.verify_client_cert(own, intermediates, UnixTime::now())?;
    Ok(())
}

/// Checks only that a client holds the key of the certificate that it shows. [`Peer`] decides whether that is trusted.
#[derive(Debug)]
struct AnyHolder(WebPkiSupportedAlgorithms);

type Signed = Result<HandshakeSignatureValid, rustls::Error>;

impl ClientCertVerifier for AnyHolder {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Signed {
        verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
