//! Turns libpq's `ssl*` options and the files in `~/.postgresql` into a TLS configuration.
//!
//! libpq goes on without a root certificate, a revocation list or a client certificate that was named but is missing.
//! Here that is an error, so that a slip in a path cannot turn a check off.

use std::fmt::Display;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::ServerCertVerifier;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, SupportedProtocolVersion};
use webpki::{CertRevocationList, OwnedCertRevocationList};
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

use super::certificate::{Roots, Verifier};
use super::connection_string::{Parameters, invalid};
use crate::{Error, Result};

/// libpq's `sslmode`, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: &[(&str, SslMode)] = &[
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

pub(super) fn mode(parameters: &Parameters) -> Result<SslMode> {
    let given = parameters.choice("sslmode", MODES)?;
    if parameters.get("sslrootcert") != Some("system") {
        return Ok(given.unwrap_or(SslMode::Prefer));
    }
    // Anyone can get a certificate from a public authority, so only the name in it means anything.
    if given.is_some_and(|mode| mode != SslMode::VerifyFull) {
        return Err(invalid("`sslrootcert=system` needs `sslmode=verify-full`"));
    }
    Ok(SslMode::VerifyFull)
}

/// Reads the files afresh, so that a renewed certificate needs no restart.
pub(crate) fn client_config(parameters: &Parameters, mode: SslMode) -> Result<ClientConfig> {
    #[allow(deprecated, reason = "ring is the provider throughout; see `base::net`")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let builder = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&protocol_versions(parameters)?)
        .map_err(|_| {
            invalid("`ssl_min_protocol_version` and `ssl_max_protocol_version` allow neither TLS 1.2 nor 1.3")
        })?
        .dangerous()
        .with_custom_certificate_verifier(verifier(parameters, mode, &provider)?);
    let mut config = match client_certificate(parameters, &provider)? {
        Some(certificate) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certificate))),
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = parameters.choice("sslsni", &[("0", false), ("1", true)])?.unwrap_or(true);
    config.alpn_protocols = vec![b"postgresql".to_vec()];
    Ok(config)
}

fn protocol_versions(parameters: &Parameters) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let minors = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
    let lowest = parameters.choice("ssl_min_protocol_version", &minors)?.unwrap_or(2);
    let highest = parameters.choice("ssl_max_protocol_version", &minors)?.unwrap_or(3);
    let mut versions = Vec::new();
    for (minor, version) in [(3, &TLS13), (2, &TLS12)] {
        if (lowest..=highest).contains(&minor) {
            versions.push(version);
        }
    }
    Ok(versions)
}

fn verifier(
    parameters: &Parameters,
    mode: SslMode,
    provider: &Arc<CryptoProvider>,
) -> Result<Arc<dyn ServerCertVerifier>> {
    let names_a_list = parameters.get("sslcrl").is_some() || parameters.get("sslcrldir").is_some();
    let root_file = file(parameters, "sslrootcert", "root.crt");
    let is_system = parameters.get("sslrootcert") == Some("system");
    if names_a_list && (is_system || root_file.is_none()) {
        return Err(invalid("`sslcrl` and `sslcrldir` need `sslrootcert` to name a file"));
    }
    if is_system {
        let system = rustls_platform_verifier::Verifier::new(provider.clone());
        return Ok(Arc::new(system.map_err(|cause| invalid(format!("`sslrootcert=system`: {cause}")))?));
    }
    let roots = match root_file {
        // As in libpq, a root file turns the check on in every mode.
        Some(path) => Some(Roots::new(read_pem("sslrootcert", &path)?, revocation_lists(parameters)?)),
        None if mode >= SslMode::VerifyCa => {
            return Err(invalid("its `sslmode` needs a root certificate, and ~/.postgresql/root.crt does not exist")
                .next("give `sslrootcert=FILE`, or `sslrootcert=system` for a public authority"));
        }
        None => None,
    };
    let algorithms = provider.signature_verification_algorithms;
    Ok(Arc::new(Verifier { roots, checks_name: mode == SslMode::VerifyFull, algorithms }))
}

fn revocation_lists(parameters: &Parameters) -> Result<Vec<CertRevocationList<'static>>> {
    let mut files = Vec::new();
    if let Some(dir) = parameters.get("sslcrldir").map(Path::new) {
        for entry in std::fs::read_dir(dir).map_err(|cause| unusable("sslcrldir", dir, cause))? {
            let path = entry.map_err(|cause| unusable("sslcrldir", dir, cause))?.path();
            // `openssl rehash` names the lists HASH.r0, HASH.r1 and so on.
            let number = path.extension().and_then(|extension| extension.to_str()?.strip_prefix('r'));
            if number.is_some_and(|number| number.parse::<u32>().is_ok()) {
                files.push(("sslcrldir", path));
            }
        }
        if files.is_empty() {
            return Err(unusable("sslcrldir", dir, "it holds no list that `openssl rehash` has named"));
        }
    }
    if files.is_empty() || parameters.get("sslcrl").is_some() {
        files.extend(file(parameters, "sslcrl", "root.crl").map(|path| ("sslcrl", path)));
    }
    let mut lists = Vec::new();
    for (keyword, path) in files {
        for der in read_pem::<CertificateRevocationListDer>(keyword, &path)? {
            let list = OwnedCertRevocationList::from_der(&der).map_err(|cause| unusable(keyword, &path, cause))?;
            let fields =
                CertificateList::from_der(&der).map_err(|cause| unusable(keyword, &path, cause))?.tbs_cert_list;
            lists.push((fields.this_update.to_unix_duration(), list.into()));
        }
    }
    // Of an authority's lists webpki uses the first, and libpq the newest.
    lists.sort_by_key(|(issued, _)| std::cmp::Reverse(*issued));
    Ok(lists.into_iter().map(|(_, list)| list).collect())
}

fn client_certificate(parameters: &Parameters, provider: &CryptoProvider) -> Result<Option<CertifiedKey>> {
    if parameters.choice("sslcertmode", &[("allow", true), ("disable", false)])? == Some(false) {
        return Ok(None);
    }
    let Some(path) = file(parameters, "sslcert", "postgresql.crt") else { return Ok(None) };
    let chain: Vec<CertificateDer> = read_pem("sslcert", &path)?;
    let Some(path) = file(parameters, "sslkey", "postgresql.key") else {
        return Err(invalid("there is a client certificate, but no `sslkey` or ~/.postgresql/postgresql.key"));
    };
    let key = provider.key_provider.load_private_key(read_key(&path)?);
    Ok(Some(CertifiedKey::new(chain, key.map_err(|cause| unusable("sslkey", &path, cause))?)))
}

fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let metadata = std::fs::metadata(path).map_err(|cause| unusable("sslkey", path, cause))?;
    let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    if !metadata.is_file() || metadata.mode() & forbidden != 0 {
        return Err(unusable("sslkey", path, "it must be a plain file of mode 0600, or 0640 if root owns it"));
    }
    let bytes = std::fs::read(path).map_err(|cause| unusable("sslkey", path, cause))?;
    match PrivateKeyDer::from_pem_slice(&bytes) {
        Ok(key) => Ok(key),
        Err(_) => PrivateKeyDer::try_from(bytes).map_err(|_| unusable("sslkey", path, "it holds no unencrypted key")),
    }
}

/// Gives the file that `keyword` names, or else its default in `~/.postgresql` if that exists.
fn file(parameters: &Parameters, keyword: &str, default: &str) -> Option<PathBuf> {
    if let Some(named) = parameters.get(keyword) {
        return Some(named.into());
    }
    let path = std::env::home_dir()?.join(".postgresql").join(default);
    path.exists().then_some(path)
}

fn read_pem<T: PemObject>(keyword: &str, path: &Path) -> Result<Vec<T>> {
    let bytes = std::fs::read(path).map_err(|cause| unusable(keyword, path, cause))?;
    match T::pem_slice_iter(&bytes).collect::<Result<Vec<T>, _>>() {
        Ok(items) if !items.is_empty() => Ok(items),
        _ => Err(unusable(keyword, path, "it is not a PEM file of that kind")),
    }
}

fn unusable(keyword: &str, path: &Path, cause: impl Display) -> Error {
    invalid(format!("`{keyword}`, {}: {cause}", path.display())).next("correct that file, or name another")
}
