//! A silo's configuration file.

mod parse;
mod secrets;
mod tuning;

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use bytesize::ByteSize;
use grainery::grpc::SecretString;
use serde::Deserialize;

pub use self::{secrets::SecretsFile, tuning::Tuning};
use super::{Result, error::fail, input::read_text};

/// The configuration's name in a site's directory.
pub const FILE_NAME: &str = "grainery.toml";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(skip)]
    pub path: PathBuf,
    pub site: String,
    pub data_dir: Option<PathBuf>,
    pub listen: SocketAddr,
    pub metrics_listen: Option<SocketAddr>,
    #[serde(default)]
    pub allow_plaintext: bool,
    pub secrets_file: Option<PathBuf>,
    pub cache_bytes: Option<ByteSize>,
    pub max_exports: Option<std::num::NonZeroU16>,
    #[serde(default, with = "humantime_serde")]
    pub stop_timeout: Option<Duration>,
    #[serde(default)]
    pub tls: Tls,
    #[serde(default)]
    pub peers: BTreeMap<String, String>,
    #[serde(default)]
    pub trees: BTreeMap<String, Tuning>,
    #[serde(default)]
    pub replication: Tuning,
    pub cluster: Option<Cluster>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    authority: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub postgres: SecretString,
    pub silo_listen: SocketAddr,
    pub silo_advertise: Option<String>,
    pub name: Option<String>,
}

/// A certificate chain and its private key, in PEM.
pub struct Identity {
    pub certificate: String,
    pub key: String,
}

impl Config {
    /// Reads a file, or the one in a site's directory.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { path.join(FILE_NAME) } else { path.into() };
        let config = Self { path: path.clone(), ..parse::file(&path, parse::Quoting::Values)? };
        match config.contradiction() {
            Some(why) => fail!("{}: {why}", path.display()),
            None => Ok(config),
        }
    }

    fn contradiction(&self) -> Option<String> {
        let is_name =
            |name: &&String| !name.is_empty() && name.bytes().all(|b| b.is_ascii_graphic());
        if let Some(name) = self.peers.keys().chain([&self.site]).find(|name| !is_name(name)) {
            return Some(format!("{name:?} cannot name a site; use ASCII, with no spaces"));
        }
        let rules = [
            (
                self.peers.contains_key(&self.site),
                "this site's id is also under [peers]; give each site an id of its own",
            ),
            (
                self.data_dir.is_none() && self.cluster.is_none(),
                "there is nowhere to keep data; set `data_dir`, or add a [cluster] section",
            ),
            (
                self.data_dir.is_some() && self.cluster.is_some(),
                "[cluster] keeps the data in PostgreSQL; remove `data_dir` or the section",
            ),
            (
                self.tls.certificate.is_some() != self.tls.key.is_some(),
                "[tls] needs both `certificate` and `key`",
            ),
            (
                self.replication.mode.is_some() || self.replication.replicate.is_some(),
                "`mode` and `replicate` belong under [trees.NAME], not [replication]",
            ),
        ];
        rules.into_iter().find_map(|(is_broken, why)| is_broken.then(|| why.into()))
    }

    /// A path in the file is relative to the file.
    pub fn locate(&self, path: &Path) -> PathBuf {
        self.path.with_file_name("").join(path)
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        let pair = self.pem(&self.tls.certificate)?.zip(self.pem(&self.tls.key)?);
        Ok(pair.map(|(certificate, key)| Identity { certificate, key }))
    }

    /// The certificates to trust in place of the system's.
    pub fn authority(&self) -> Result<Option<String>> {
        self.pem(&self.tls.authority)
    }

    /// The secrets file's contents, overridden by the environment.
    pub fn secrets(&self) -> Result<SecretsFile> {
        let read = |path: &Path| parse::file(&self.locate(path), parse::Quoting::Nothing);
        let stored: Option<SecretsFile> = self.secrets_file.as_deref().map(read).transpose()?;
        Ok(stored.unwrap_or_default().with_env())
    }

    /// Where a client on the same machine finds the server.
    pub fn url(&self) -> String {
        let mut address = self.listen;
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        format!("{}://{address}", self.scheme())
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.certificate.is_some() { "https" } else { "http" }
    }

    fn pem(&self, path: &Option<PathBuf>) -> Result<Option<String>> {
        path.as_ref().map(|path| read_text(&self.locate(path))).transpose()
    }
}
