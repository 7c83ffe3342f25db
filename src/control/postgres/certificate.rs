//! Judges a server's certificate by libpq's rules.
//!
//! webpki checks chains and revocation, but keeps to the rules of the web. PostgreSQL's own manual makes certificates
//! that break them: self-signed ones that are their own authority, X.509 version 1, and a host only in the common name.
//! Those three cases are handled here. Linking OpenSSL instead would slow the start of every `section` command.

use std::net::IpAddr;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, TrustAnchor, UnixTime,
};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};
use webpki::{
    CertRevocationList, EndEntityCert, ExpirationPolicy, KeyUsage, RawPublicKeyEntity, RevocationOptionsBuilder,
    VerifiedPath,
};
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::ext::pkix::{self, BasicConstraints, ExtendedKeyUsage, NameConstraints, SubjectAltName};
use x509_cert::{Certificate, Version};

type Algorithms = [&'static dyn SignatureVerificationAlgorithm];

#[derive(Debug)]
pub(super) struct Verifier {
    /// Without them any certificate is taken, though the server must still hold its key.
    pub roots: Option<Roots>,
    pub checks_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

/// What `sslrootcert` and `sslcrl` hold.
#[derive(Debug)]
pub(super) struct Roots {
    self_signed: Vec<(Certificate, TrustAnchor<'static>)>,
    /// These may complete a chain, but as in libpq they cannot end one.
    intermediates: Vec<CertificateDer<'static>>,
    revoked: Vec<CertRevocationList<'static>>,
}

impl Roots {
    /// A certificate that cannot be read vouches for nothing, but does not spoil the rest of a bundle.
    pub(super) fn new(certificates: Vec<CertificateDer<'static>>, revoked: Vec<CertRevocationList<'static>>) -> Self {
        let mut roots = Self { self_signed: Vec::new(), intermediates: Vec::new(), revoked };
        for der in certificates {
            let Ok(certificate) = parse(&der) else { continue };
            if certificate.tbs_certificate.issuer != certificate.tbs_certificate.subject {
                roots.intermediates.push(der);
            } else if let Ok(anchor) = webpki::anchor_from_trusted_cert(&der) {
                roots.self_signed.push((certificate, anchor.to_owned()));
            }
        }
        roots
    }

    /// Gives the roots that may vouch for another certificate. webpki would take even an expired one.
    fn authorities(&self, now: UnixTime) -> impl Iterator<Item = &(Certificate, TrustAnchor<'static>)> {
        self.self_signed.iter().filter(move |(root, _)| is_authority(root) && is_current(root, now))
    }

    fn check_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        algorithms: &Algorithms,
    ) -> Result<(), webpki::Error> {
        let anchors: Vec<TrustAnchor> = self.authorities(now).map(|(_, anchor)| anchor.clone()).collect();
        let lists: Vec<&CertRevocationList> = self.revoked.iter().collect();
        // The builder fails only when there are no lists.
        let revocation = RevocationOptionsBuilder::new(&lists).ok();
        let revocation = revocation.map(|options| options.with_expiration_policy(ExpirationPolicy::Enforce).build());
        let usage = KeyUsage::server_auth();
        // webpki does not look at an authority's key usage.
        let mut intermediates = intermediates.to_vec();
        intermediates.retain(|der| parse(der).is_ok_and(|certificate| is_authority(&certificate)));
        let check_limits = |path: &VerifiedPath<'_>| {
            if self.is_within_limits(path) { Ok(()) } else { Err(webpki::Error::NameConstraintViolation) }
        };
        let leaf = EndEntityCert::try_from(leaf)?;
        leaf.verify_for_usage(algorithms, &anchors, &intermediates, now, usage, revocation, Some(&check_limits))?;
        Ok(())
    }

    /// webpki forgets how long a chain a root allows, and holds no common name to an authority's limits on names.
    fn is_within_limits(&self, path: &VerifiedPath<'_>) -> bool {
        let Some((root, _)) = self.self_signed.iter().find(|(_, anchor)| anchor == path.anchor()) else { return false };
        let constraints = root.tbs_certificate.get::<BasicConstraints>().ok().flatten();
        let longest = constraints.and_then(|(_, constraints)| constraints.path_len_constraint);
        if longest.is_some_and(|longest| path.intermediate_certificates().count() > usize::from(longest)) {
            return false;
        }
        let is_limited = limits_names(root)
            || path.intermediate_certificates().any(|it| parse(&it.der()).is_ok_and(|it| limits_names(&it)));
        let has_alternative_names =
            |leaf: Certificate| matches!(leaf.tbs_certificate.get::<SubjectAltName>(), Ok(Some(_)));
        !is_limited || parse(&path.end_entity().der()).is_ok_and(has_alternative_names)
    }

    /// Checks a certificate that webpki cannot. It must be a root itself, or be signed directly by one.
    fn check_without_chain(&self, leaf: &Certificate, now: UnixTime, algorithms: &Algorithms) -> Result<(), Error> {
        if !self.revoked.is_empty() {
            return Err(refusal("cannot be checked against `sslcrl`, being self-signed or of X.509 version 1"));
        }
        if !is_current(leaf, now) {
            return Err(refusal("has expired, or is not valid yet"));
        }
        if !is_for_servers(leaf) {
            return Err(refusal("is not for a server"));
        }
        if self.holds(leaf) {
            return Ok(());
        }
        let signed = leaf.tbs_certificate.to_der().map_err(bad_encoding)?;
        for (root, _) in self.authorities(now) {
            if root.tbs_certificate.subject == leaf.tbs_certificate.issuer
                && has_signed(root, &signed, leaf.signature.raw_bytes(), algorithms)?
                && !limits_names(root)
            {
                return Ok(());
            }
        }
        Err(refusal("is of X.509 version 1, and is not signed directly by a root in `sslrootcert`"))
    }

    fn holds(&self, certificate: &Certificate) -> bool {
        self.self_signed.iter().any(|(root, _)| root == certificate)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        der: &CertificateDer<'_>,
        sent: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(roots) = &self.roots else { return Ok(ServerCertVerified::assertion()) };
        let leaf = parse(der)?;
        let intermediates = [sent, &roots.intermediates].concat();
        if leaf.tbs_certificate.version == Version::V1 || roots.holds(&leaf) {
            roots.check_without_chain(&leaf, now, self.algorithms.all)?;
        } else if let Err(cause) = roots.check_chain(der, &intermediates, now, self.algorithms.all) {
            return Err(refusal(&format!("does not pass `sslrootcert` and `sslcrl` ({cause})")));
        }
        if self.checks_name {
            // webpki holds only alternative names to an authority's limits, so under limits only they count.
            let mut is_limited = roots.self_signed.iter().any(|(root, _)| limits_names(root));
            for intermediate in &intermediates {
                is_limited |= limits_names(&parse(intermediate)?);
            }
            if !names_host(&leaf, &host.to_str(), is_limited)? {
                return Err(refusal("is not for the name in `host`"));
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        for (scheme, algorithms) in self.algorithms.mapping {
            if *scheme == signed.scheme && has_signed(&parse(der)?, message, signed.signature(), algorithms)? {
                return Ok(HandshakeSignatureValid::assertion());
            }
        }
        Err(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        der: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(&parse(der)?)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The common name counts only if there is no alternative name of the host's kind, an address or a DNS name.
fn names_host(certificate: &Certificate, host: &str, is_limited: bool) -> Result<bool, Error> {
    let address = match host.parse() {
        Ok(IpAddr::V4(address)) => Some(address.octets().to_vec()),
        Ok(IpAddr::V6(address)) => Some(address.octets().to_vec()),
        Err(_) => None,
    };
    let alternatives = certificate.tbs_certificate.get::<SubjectAltName>().map_err(bad_encoding)?;
    let mut common_name_counts = !is_limited;
    for name in alternatives.map(|(_, names)| names.0).unwrap_or_default() {
        match (name, &address) {
            (GeneralName::IpAddress(named), Some(address)) if named.as_bytes() == address => return Ok(true),
            (GeneralName::DnsName(named), None) if matches(named.as_str(), host) => return Ok(true),
            (GeneralName::DnsName(named), Some(_)) if named.as_str() == host && !is_limited => return Ok(true),
            (GeneralName::IpAddress(_), Some(_)) | (GeneralName::DnsName(_), None) => common_name_counts = false,
            _ => {}
        }
    }
    let mut attributes = certificate.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
    let Some(common_name) = attributes.find(|attribute| attribute.oid == COMMON_NAME) else { return Ok(false) };
    Ok(common_name_counts && matches(&String::from_utf8_lossy(common_name.value.value()), host))
}

/// A leading `*` stands for exactly one label.
fn matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !rest.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

fn has_signed(signer: &Certificate, message: &[u8], signature: &[u8], algorithms: &Algorithms) -> Result<bool, Error> {
    let key = public_key(signer)?;
    let key = RawPublicKeyEntity::try_from(&key).map_err(bad_encoding)?;
    Ok(algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok()))
}

fn public_key(certificate: &Certificate) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    Ok(certificate.tbs_certificate.subject_public_key_info.to_der().map_err(bad_encoding)?.into())
}

fn is_current(certificate: &Certificate, now: UnixTime) -> bool {
    let validity = certificate.tbs_certificate.validity;
    let (first, last) = (validity.not_before.to_unix_duration(), validity.not_after.to_unix_duration());
    (first.as_secs()..=last.as_secs()).contains(&now.as_secs())
}

/// Version 1 cannot say whether it may sign certificates, so it may.
fn is_authority(certificate: &Certificate) -> bool {
    let fields = &certificate.tbs_certificate;
    let (Ok(constraints), Ok(usage)) = (fields.get::<BasicConstraints>(), fields.get::<pkix::KeyUsage>()) else {
        return false;
    };
    let is_marked = match constraints {
        Some((_, constraints)) => constraints.ca,
        None => fields.version == Version::V1 || usage.is_some(),
    };
    is_marked && usage.is_none_or(|(_, usage)| usage.key_cert_sign()) && is_for_servers(certificate)
}

fn is_for_servers(certificate: &Certificate) -> bool {
    let usages = certificate.tbs_certificate.get::<ExtendedKeyUsage>();
    usages.is_ok_and(|usages| usages.is_none_or(|(_, usages)| usages.0.contains(&ID_KP_SERVER_AUTH)))
}

fn limits_names(authority: &Certificate) -> bool {
    !matches!(authority.tbs_certificate.get::<NameConstraints>(), Ok(None))
}

fn parse(der: &CertificateDer<'_>) -> Result<Certificate, Error> {
    Certificate::from_der(der).map_err(bad_encoding)
}

fn bad_encoding<Cause>(_: Cause) -> Error {
    CertificateError::BadEncoding.into()
}

fn refusal(reason: &str) -> Error {
    Error::General(format!("the server's certificate {reason}"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::Arc;

    use rustls::crypto::CryptoProvider;
    use rustls::pki_types::PrivateKeyDer;
    use rustls::pki_types::pem::PemObject;
    use rustls::sign::{CertifiedKey, SingleCertAndKey};
    use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

    use super::*;

    fn self_signed() -> (CertificateDer<'static>, PrivateKeyDer<'static>) {
        let arguments = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db -keyout -";
        let pem = Command::new("openssl").args(arguments.split(' ')).output().unwrap().stdout;
        (CertificateDer::from_pem_slice(&pem).unwrap(), PrivateKeyDer::from_pem_slice(&pem).unwrap())
    }

    fn deliver(from: &mut Connection, to: &mut Connection) -> Result<(), Error> {
        let mut bytes = Vec::new();
        while from.wants_write() {
            from.write_tls(&mut bytes).unwrap();
        }
        let mut unread = &bytes[..];
        while !unread.is_empty() {
            to.read_tls(&mut unread).unwrap();
            to.process_new_packets()?;
        }
        Ok(())
    }

    /// PostgreSQL will not start with a key that is not its certificate's, so this server is in memory.
    #[test]
    fn a_server_must_hold_the_key_of_the_certificate_that_it_shows() {
        crate::base::net::runtime();
        let provider = CryptoProvider::get_default().unwrap();
        let ((certificate, key), (_, other_key)) = (self_signed(), self_signed());
        for version in rustls::ALL_VERSIONS {
            for (key, expected) in [(&key, Ok(())), (&other_key, Err(CertificateError::BadSignature.into()))] {
                let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[version]);
                let server = server.unwrap().with_no_client_auth();
                let key = provider.key_provider.load_private_key(key.clone_key()).unwrap();
                let shown = SingleCertAndKey::from(CertifiedKey::new(vec![certificate.clone()], key));
                let mut server =
                    ServerConnection::new(server.with_cert_resolver(Arc::new(shown)).into()).unwrap().into();

                let roots = Some(Roots::new(vec![certificate.clone()], Vec::new()));
                let verifier =
                    Verifier { roots, checks_name: true, algorithms: provider.signature_verification_algorithms };
                let client = ClientConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[version]);
                let client = client.unwrap().dangerous().with_custom_certificate_verifier(Arc::new(verifier));
                let mut client = ClientConnection::new(client.with_no_client_auth().into(), "db".try_into().unwrap())
                    .unwrap()
                    .into();

                deliver(&mut client, &mut server).unwrap();
                assert_eq!(deliver(&mut server, &mut client), expected, "{version:?}");
            }
        }
    }

    #[test]
    fn a_wildcard_stands_for_one_whole_label() {
        assert!(matches("*.db.example", "A.DB.example"));
        for host in ["db.example", ".db.example", "a.b.db.example", "a.db.example.org"] {
            assert!(!matches("*.db.example", host), "{host}");
        }
        assert!(!matches("a*.db.example", "ab.db.example"));
        assert!(!matches("*", "db"));
    }
}
