//! `grainery init`: everything that a set of sites needs to replicate over TLS.

mod certificates;
mod plan;

use std::{
    collections::BTreeMap,
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use self::{
    certificates::Authority,
    plan::{Site, SiteSpec, TreeSpec},
};
use super::{
    Outcome, Result,
    config::FILE_NAME,
    error::{Attempt, fail},
    output::say,
};

const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

#[derive(clap::Args)]
#[command(next_line_help = true)]
pub struct Init {
    /// Where to write a directory for each site
    dir: PathBuf,
    /// The sites, each as NAME or NAME=HOST[:PORT]. Without a host, it is on this machine
    #[arg(long, value_delimiter = ',', default_value = "a,b")]
    sites: Vec<SiteSpec>,
    /// The trees to replicate, each as NAME or NAME:MODE (lww, or-set, pn-counter)
    #[arg(long, value_delimiter = ',', default_value = "cities,tags:or-set,visits:pn-counter")]
    trees: Vec<TreeSpec>,
}

impl Init {
    pub fn run(self) -> Result<Outcome> {
        let sites = plan::sites(self.sites)?;
        plan::require_distinct("tree", self.trees.iter().map(|tree| tree.name.clone()))?;
        let authority = Authority::new().cannot("make a certificate authority")?;
        let mut files = vec![
            (self.dir.join("ca.pem"), authority.certificate(), PUBLIC),
            (self.dir.join("ca.key"), authority.key(), PRIVATE),
        ];
        let mut shared = BTreeMap::new();
        for site in &sites {
            let peers: Vec<_> = sites.iter().filter(|peer| peer.name != site.name).collect();
            let identity = authority.issue(site).cannot("make a certificate")?;
            let own = [
                (FILE_NAME, configuration(site, &peers, &self.trees), PUBLIC),
                ("secrets.toml", secrets(site, &peers, &mut shared), PRIVATE),
                ("ca.pem", authority.certificate(), PUBLIC),
                ("site.pem", identity.certificate, PUBLIC),
                ("site.key", identity.key, PRIVATE),
            ];
            let home = self.dir.join(&site.name);
            files.extend(own.map(|(name, text, mode)| (home.join(name), text, mode)));
        }
        if let Some((path, ..)) = files.iter().find(|(path, ..)| path.exists()) {
            fail!("{} already exists, and is left as it is; name a new directory", path.display());
        }
        for (path, text, mode) in files {
            create(&path, &text, mode).writing(&path)?;
        }
        describe(&self.dir, &sites, &self.trees)
    }
}

/// 256 random bits.
#[expect(clippy::disallowed_methods, reason = "a secret must not replay from a seed")]
pub fn new_secret() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>())
}

fn create(path: &Path, text: &str, mode: u32) -> std::io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    let mut options = fs::File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
    options.write(true).create_new(true).open(path)?.write_all(text.as_bytes())
}

fn configuration(site: &Site, peers: &[&Site], trees: &[TreeSpec]) -> String {
    let peers: String =
        peers.iter().map(|it| format!("{} = \"{}\"\n", it.name, it.url())).collect();
    let tree = |tree: &TreeSpec| format!("[trees.{}]\nmode = \"{}\"\n\n", tree.name, tree.mode);
    format!(
        include_str!("grainery.toml.in"),
        site = site.name,
        listen = site.listen(),
        metrics_port = site.metrics_port(),
        silo_port = site.silo_port(),
        peers = peers,
        trees = trees.iter().map(tree).collect::<String>(),
    )
}

/// Each pair of sites shares a secret of its own, so that no site can pass for another.
fn secrets(site: &Site, peers: &[&Site], shared: &mut BTreeMap<[String; 2], String>) -> String {
    let mut text = format!(
        "# Keep this file private. SIGHUP makes the server read it again.\n\n\
         # The token that clients present.\n[clients]\nsecret = \"{}\"\n",
        new_secret()
    );
    for Site { name, .. } in peers {
        let mut pair = [site.name.clone(), name.clone()];
        pair.sort();
        let secret = shared.entry(pair).or_insert_with(new_secret);
        text +=
            &format!("\n# Shared with site {name} alone.\n[peers.{name}]\nsecret = \"{secret}\"\n");
    }
    text
}

fn describe(dir: &Path, sites: &[Site], trees: &[TreeSpec]) -> Result<Outcome> {
    let trees: Vec<_> = trees.iter().map(|tree| format!("{} ({})", tree.name, tree.mode)).collect();
    say(format_args!("The sites replicate these trees over TLS: {}.\n", trees.join(", ")))?;
    for site in sites {
        let config = shell_word(&dir.join(&site.name).join(FILE_NAME));
        say(format_args!("Start site {}, at {}:", site.name, site.url()))?;
        say(format_args!("    grainery serve --config {config}"))?;
    }
    if let Some(site) = sites.first() {
        let home = shell_word(&dir.join(&site.name));
        say(format_args!("\nThen see how it is doing:\n    grainery --config {home} status"))?;
    }
    Ok(Outcome::Success)
}

fn shell_word(path: &Path) -> String {
    let text = path.display().to_string();
    match text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c)) {
        true => text,
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}
