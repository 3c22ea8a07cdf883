//! Names for the machines of a simulation, alone and in groups.

use std::fmt;

use crate::Cluster;

/// A silo, across its restarts, or a cluster's client.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SiloId {
    pub(crate) cluster: usize,
    /// Silos count from 1, after the client.
    pub(crate) number: usize,
}

impl SiloId {
    pub(crate) fn client_of(cluster: usize) -> Self {
        Self { cluster, number: 0 }
    }

    pub(crate) fn is_client(self) -> bool {
        self.number == 0
    }
}

impl fmt::Display for SiloId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.number {
            0 => f.write_str("client"),
            number => write!(f, "silo-{number}"),
        }
    }
}

impl fmt::Debug for SiloId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} of cluster {}", self.cluster + 1)
    }
}

/// One end of a [`Route`](crate::Route): a silo, a list of them, or a whole `&Cluster` with its
/// client and any silo added later.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hosts(Group);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Group {
    Listed(Vec<SiloId>),
    Cluster(usize),
    Everyone,
}

impl Hosts {
    pub(crate) const EVERYONE: Self = Self(Group::Everyone);

    pub(crate) fn cluster(index: usize) -> Self {
        Self(Group::Cluster(index))
    }

    pub(crate) fn contains(&self, host: SiloId) -> bool {
        match &self.0 {
            Group::Listed(hosts) => hosts.contains(&host),
            Group::Cluster(cluster) => host.cluster == *cluster,
            Group::Everyone => true,
        }
    }
}

impl From<SiloId> for Hosts {
    fn from(silo: SiloId) -> Self {
        [silo].into()
    }
}

impl From<Vec<SiloId>> for Hosts {
    fn from(silos: Vec<SiloId>) -> Self {
        Self(Group::Listed(silos))
    }
}

impl From<&[SiloId]> for Hosts {
    fn from(silos: &[SiloId]) -> Self {
        silos.to_vec().into()
    }
}

impl<const N: usize> From<[SiloId; N]> for Hosts {
    fn from(silos: [SiloId; N]) -> Self {
        silos.to_vec().into()
    }
}

impl From<&Cluster> for Hosts {
    fn from(cluster: &Cluster) -> Self {
        Self::cluster(cluster.client_id().cluster)
    }
}

/// The clusters' names, by which traces tell their silos apart.
#[derive(Clone, Debug, Default)]
pub(crate) struct Names(Vec<String>);

impl Names {
    /// Adds a cluster and gives its index and name, unless the name is taken.
    pub(crate) fn add(&mut self, name: Option<String>) -> Result<(usize, String), String> {
        let name = name.unwrap_or_else(|| format!("cluster-{}", self.0.len() + 1));
        if self.0.contains(&name) {
            return Err(format!("there is already a cluster named {name:?}"));
        }
        self.0.push(name.clone());
        Ok((self.0.len() - 1, name))
    }

    pub(crate) fn host(&self, host: SiloId) -> String {
        match &self.0[..] {
            [_] => host.to_string(),
            names => format!("{}/{host}", names[host.cluster].escape_debug()),
        }
    }

    pub(crate) fn hosts(&self, hosts: &Hosts) -> String {
        match &hosts.0 {
            Group::Listed(hosts) => {
                hosts.iter().map(|host| self.host(*host)).collect::<Vec<_>>().join(", ")
            }
            Group::Cluster(cluster) => self.0[*cluster].escape_debug().to_string(),
            Group::Everyone => "everyone".to_owned(),
        }
    }
}
