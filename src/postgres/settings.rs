//! What a connection URL asks for.

use std::{fmt::Display, net::IpAddr, time::Duration};

use grainery_runtime::storage::StorageError;
use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres::{
    Config,
    config::{Host, SslMode, TargetSessionAttrs},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::connection::describe;

/// With the longest key, this still fits an index entry.
const MAX_CLUSTER_BYTES: usize = 255;

const DEAD_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Settings {
    pub cluster: String,
    pub config: Config,
    pub tls: MakeRustlsConnect,
}

impl Settings {
    pub fn parse(url: &str, cluster: &str) -> Result<Self, StorageError> {
        if cluster.is_empty() || cluster.len() > MAX_CLUSTER_BYTES || cluster.contains('\0') {
            let rule = format!("a cluster's name takes 1 to {MAX_CLUSTER_BYTES} bytes, and no NUL");
            return Err(StorageError::Unavailable(rule));
        }
        let Url { rest, sslmode, sslrootcert } = Url::split(url.trim())?;
        let mut config: Config = rest.parse().map_err(|error| invalid(describe(&error)))?;
        config.ssl_mode(match sslmode.as_deref() {
            Some("disable") => SslMode::Disable,
            Some("require" | "verify-ca" | "verify-full") => SslMode::Require,
            None | Some("allow" | "prefer") if sslrootcert.is_none() && is_local(&config) => {
                SslMode::Disable
            }
            None | Some("allow" | "prefer") => SslMode::Require,
            Some(_) => return Err(invalid("sslmode must be disable, require or verify-full")),
        });
        // A standby would answer reads with old rows.
        config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        config.keepalives_idle(config.get_keepalives_idle().min(DEAD_AFTER));
        config.tcp_user_timeout(*config.get_tcp_user_timeout().unwrap_or(&DEAD_AFTER));
        config.connect_timeout(*config.get_connect_timeout().unwrap_or(&Duration::from_secs(2)));
        config.application_name(config.get_application_name().unwrap_or("grainery").to_owned());

        let roots = match config.get_ssl_mode() {
            SslMode::Disable => RootCertStore::empty(),
            _ => roots(sslrootcert.as_deref())?,
        };
        let tls = ClientConfig::builder_with_provider(crate::crypto::provider())
            .with_safe_default_protocol_versions()
            .map_err(StorageError::unavailable)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        Ok(Self { cluster: cluster.into(), config, tls: MakeRustlsConnect::new(tls) })
    }
}

/// A URL without the two parameters that the driver does not know in full.
struct Url {
    rest: String,
    sslmode: Option<String>,
    sslrootcert: Option<String>,
}

impl Url {
    fn split(url: &str) -> Result<Self, StorageError> {
        // Each of these mistakes could put part of a password in an error message.
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(invalid("it must start with postgres://"));
        }
        let (credentials, place) = url.split_at(url.find('@').unwrap_or(0));
        if place.matches('@').count() > 1 || reaches_past_the_host(credentials) {
            return Err(invalid(
                "write any @ but the one before the host as %40, and a ? in a password as %3F",
            ));
        }
        let (place, query) = place.split_once('?').unwrap_or((place, ""));
        let (mut sslmode, mut sslrootcert, mut others) = (None, None, Vec::new());
        let decode = |value| Some(percent_decode_str(value).decode_utf8_lossy().into_owned());
        for parameter in query.split('&') {
            match parameter.split_once('=') {
                Some(("sslmode", value)) => sslmode = decode(value),
                Some(("sslrootcert", value)) => sslrootcert = decode(value),
                _ => others.push(parameter),
            }
        }
        Ok(Self {
            rest: format!("{credentials}{place}?{}", others.join("&")),
            sslmode,
            sslrootcert,
        })
    }
}

/// The driver takes all that precedes an @ for a user and password, even a path and parameters.
fn reaches_past_the_host(credentials: &str) -> bool {
    let credentials = credentials.split_once("://").map_or("", |(_, rest)| rest);
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let is_port_or_path = |text: &str| text.parse::<u16>().is_ok() || text.contains('/');
    user.contains(['/', '?']) || password.split_once('?').is_some_and(|(it, _)| is_port_or_path(it))
}

fn is_local(config: &Config) -> bool {
    let local = |host: &Host| match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
        #[cfg(unix)]
        Host::Unix(_) => true,
    };
    config.get_hosts().iter().all(local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

fn roots(file: Option<&str>) -> Result<RootCertStore, StorageError> {
    let certificates = match file {
        None | Some("system") => rustls_native_certs::load_native_certs().certs,
        Some(file) => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(|error| invalid(format!("cannot read sslrootcert {file}: {error}")))?,
    };
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates) {
        (0, _) => Err(invalid("no root certificate was found; set sslrootcert to a PEM file")),
        _ => Ok(roots),
    }
}

fn invalid(why: impl Display) -> StorageError {
    StorageError::Unavailable(format!("the PostgreSQL URL cannot be used: {why}"))
}
