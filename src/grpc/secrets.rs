//! What a site presents to its peers, and accepts from them and from clients.

use std::{collections::BTreeMap, env, mem, sync::Arc};

use parking_lot::{RwLock, RwLockReadGuard};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use subtle::{Choice, ConstantTimeEq};
use tokio_util::sync::CancellationToken;
use tonic::metadata::AsciiMetadataValue;

use super::SetupError;

pub(super) const TOKEN_HEADER: &str = "authorization";
pub(super) const SECRET_HEADER: &str = "x-lattice-replication-secret";
pub(super) const ORIGIN_HEADER: &str = "x-lattice-replication-origin";

/// A secret, and others that are accepted while it is being changed.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Keyring {
    /// Presented, and accepted.
    pub secret: Option<SecretString>,
    /// Only accepted.
    pub accepted: Vec<SecretString>,
}

impl Keyring {
    /// A keyring with one secret.
    pub fn new(secret: impl Into<SecretString>) -> Self {
        Self { secret: Some(secret.into()), accepted: Vec::new() }
    }

    /// Replaces each part for which its variable is set. `accepted` names a comma-separated list.
    pub fn with_env(mut self, secret: &str, accepted: &str) -> Self {
        let read = |name| env::var(name).ok().filter(|text| !text.trim().is_empty());
        if let Some(secret) = read(secret) {
            self.secret = Some(secret.trim().into());
        }
        if let Some(list) = read(accepted) {
            let secrets = list.split(',').map(str::trim).filter(|secret| !secret.is_empty());
            self.accepted = secrets.map(Into::into).collect();
        }
        self
    }

    /// Whether it accepts a secret that `other` accepts.
    fn overlaps(&self, other: &Self) -> bool {
        other.all().any(|secret| self.accepts(secret.as_bytes()))
    }

    /// Takes the same time however much of a secret matches, and whichever one does.
    pub(super) fn accepts(&self, presented: &[u8]) -> bool {
        let matches = self.all().map(|secret| secret.as_bytes().ct_eq(presented));
        matches.fold(Choice::from(0), |any, one| any | one).into()
    }

    fn all(&self) -> impl Iterator<Item = &str> {
        self.secret.iter().chain(&self.accepted).map(ExposeSecret::expose_secret)
    }
}

/// All of a site's secrets.
#[derive(Clone, Debug, Default)]
pub struct Keyrings {
    /// The tokens that open the client and admin services.
    pub clients: Keyring,
    /// What this site shares with each peer. No other site can then pass for that peer.
    pub peers: BTreeMap<String, Keyring>,
    /// What it shares with every site that is not in `peers`.
    pub replication: Keyring,
}

impl Keyrings {
    /// Takes `clients` from `GRAINERY_TOKEN` and `GRAINERY_ACCEPTED_TOKENS`, and `replication`
    /// from `LATTICE_REPLICATION_SECRET` and `LATTICE_REPLICATION_ACCEPTED_SECRETS`, where set.
    pub fn with_env(self) -> Self {
        Self {
            clients: self.clients.with_env("GRAINERY_TOKEN", "GRAINERY_ACCEPTED_TOKENS"),
            replication: self
                .replication
                .with_env("LATTICE_REPLICATION_SECRET", "LATTICE_REPLICATION_ACCEPTED_SECRETS"),
            ..self
        }
    }

    /// The keyring for calls to and from a site.
    pub fn shared_with(&self, site: &str) -> &Keyring {
        self.peers.get(site).unwrap_or(&self.replication)
    }

    /// Every keyring that opens the replication services.
    pub(super) fn of_sites(&self) -> impl Iterator<Item = &Keyring> {
        self.peers.values().chain([&self.replication])
    }

    fn check(&self) -> Result<(), SetupError> {
        let mut all = self.of_sites().chain([&self.clients]).flat_map(Keyring::all);
        all.try_for_each(|secret| secret_header("", secret).map(drop))?;
        if self.of_sites().any(|keyring| keyring.overlaps(&self.clients)) {
            let why = "the client token is also a replication secret, so a peer could use the \
                       client API; make them differ";
            return Err(SetupError(why.into()));
        }
        Ok(())
    }
}

/// The keyrings in force. Clones share them, so that they can be changed while the site runs.
#[derive(Clone, Debug)]
pub struct Secrets(Arc<RwLock<InForce>>);

#[derive(Debug)]
pub(super) struct InForce {
    pub keyrings: Keyrings,
    pub replaced: CancellationToken,
}

impl InForce {
    fn new(keyrings: Keyrings) -> Result<Self, SetupError> {
        keyrings.check()?;
        Ok(Self { keyrings, replaced: CancellationToken::new() })
    }
}

impl Secrets {
    /// Refuses a secret that cannot be sent in a header, or that both clients and peers hold.
    pub fn new(keyrings: Keyrings) -> Result<Self, SetupError> {
        Ok(Self(Arc::new(RwLock::new(InForce::new(keyrings)?))))
    }

    /// Puts other keyrings in force from the next call on. After an error the old ones stay.
    pub fn replace(&self, keyrings: Keyrings) -> Result<(), SetupError> {
        let next = InForce::new(keyrings)?;
        let old = mem::replace(&mut *self.0.write(), next);
        old.replaced.cancel();
        Ok(())
    }

    pub(super) fn current(&self) -> RwLockReadGuard<'_, InForce> {
        self.0.read()
    }
}

/// A header value that is kept out of debug output and of HTTP/2's compression tables.
pub(super) fn secret_header(prefix: &str, secret: &str) -> Result<AsciiMetadataValue, SetupError> {
    let is_usable = !secret.is_empty() && secret.is_ascii() && secret.trim() == secret;
    let header = AsciiMetadataValue::try_from(format!("{prefix}{secret}")).ok();
    let mut header = header.filter(|_| is_usable).ok_or_else(|| {
        SetupError("a token or secret must be printable ASCII, with no space at either end".into())
    })?;
    header.set_sensitive(true);
    Ok(header)
}
