//! The sites and trees that were asked for, and where each site listens.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use grainery::tree::{Mode, limits::MAX_NAME_BYTES};
use http::uri::Authority;

use crate::cli::{Result, error::fail};

const FIRST_PORT: u16 = 7401;
const METRICS_OFFSET: u16 = 2000;
const SILO_OFFSET: u16 = 100;
const LAST_PORT: u16 = u16::MAX - METRICS_OFFSET;

#[derive(Clone)]
pub struct SiteSpec {
    name: String,
    host: String,
    port: Option<u16>,
}

#[derive(Clone)]
pub struct TreeSpec {
    pub name: String,
    pub mode: Mode,
}

pub struct Site {
    pub name: String,
    /// As in a URL, so an IPv6 address is in brackets.
    host: String,
    port: u16,
}

/// Names become directories and keys in TOML.
fn name(text: &str) -> Result<String, String> {
    let (text, is_plain) = (text.trim(), |c: char| c.is_ascii_alphanumeric() || "-_".contains(c));
    match (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_plain) {
        true => Ok(text.into()),
        false => Err(format!("a name is 1 to {MAX_NAME_BYTES} ASCII letters, digits, `-` and `_`")),
    }
}

impl FromStr for SiteSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (site, address) = text.trim().split_once('=').unwrap_or((text, "127.0.0.1"));
        let is_usable = |it: &Authority| match it.port_u16() {
            Some(port) => {
                (1..=LAST_PORT).contains(&port) && *it == *format!("{}:{port}", it.host())
            }
            None => it == it.host(),
        };
        let address = address.parse().ok().filter(|it| is_usable(it) && !it.host().is_empty());
        let address: Authority = address
            .ok_or(format!("write it like a=db.example:7401, with a port up to {LAST_PORT}"))?;
        Ok(Self { name: name(site)?, host: address.host().into(), port: address.port_u16() })
    }
}

impl FromStr for TreeSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (tree, mode) = text.trim().split_once(':').unwrap_or((text, "lww"));
        if tree.trim().starts_with("sys-") {
            return Err("`sys-` trees cannot be replicated".into());
        }
        Ok(Self { name: name(tree)?, mode: mode.parse::<Mode>().map_err(|why| why.to_string())? })
    }
}

impl SiteSpec {
    /// Every loopback address is the same machine.
    fn machine(&self) -> String {
        loopback(&self.host).map_or_else(|| self.host.to_lowercase(), |_| "localhost".into())
    }
}

fn address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

fn loopback(host: &str) -> Option<IpAddr> {
    let named = host.eq_ignore_ascii_case("localhost").then_some(Ipv4Addr::LOCALHOST.into());
    named.or(address(host)).filter(IpAddr::is_loopback)
}

/// Gives each site without a port the first that is free on its machine.
pub fn sites(specs: Vec<SiteSpec>) -> Result<Vec<Site>> {
    // Some file systems ignore case.
    require_distinct("site", specs.iter().map(|spec| spec.name.to_lowercase()))?;
    let mut taken = BTreeSet::new();
    let mut claim = |spec: &SiteSpec, port: u16| {
        let ports = [port, port + METRICS_OFFSET].map(|port| (spec.machine(), port));
        let is_free = !ports.iter().any(|port| taken.contains(port));
        if is_free {
            taken.extend(ports);
        }
        is_free
    };
    if let Some(spec) = specs.iter().find(|spec| spec.port.is_some_and(|port| !claim(spec, port))) {
        fail!(
            "a port on {} would be used twice; give site `{}` another. Each site also takes the \
             port {METRICS_OFFSET} above its own, for metrics",
            spec.host,
            spec.name
        );
    }
    let mut sites = Vec::new();
    for spec @ SiteSpec { name, host, port } in &specs {
        let free = || (FIRST_PORT..=LAST_PORT).find(|port| claim(spec, *port));
        let Some(port) = port.or_else(free) else { fail!("there are too many sites on {host}") };
        sites.push(Site { name: name.clone(), host: host.clone(), port });
    }
    Ok(sites)
}

pub fn require_distinct(what: &str, mut names: impl Iterator<Item = String>) -> Result<()> {
    let mut seen = BTreeSet::new();
    match names.find(|name| !seen.insert(name.clone())) {
        Some(name) => fail!("the {what} `{name}` is given twice; each must differ"),
        None => Ok(()),
    }
}

impl Site {
    pub fn url(&self) -> String {
        format!("https://{}:{}", self.host, self.port)
    }

    /// The host, as a certificate names it.
    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// Loopback for a site on this machine, and otherwise every interface.
    pub fn listen(&self) -> SocketAddr {
        let every: IpAddr = match address(&self.host) {
            Some(IpAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        };
        SocketAddr::new(loopback(&self.host).unwrap_or(every), self.port)
    }

    pub fn metrics_port(&self) -> u16 {
        self.port + METRICS_OFFSET
    }

    pub fn silo_port(&self) -> u16 {
        self.port + SILO_OFFSET
    }
}
