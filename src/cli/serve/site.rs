//! A site's trees and peers, as its configuration describes them.

use futures::{StreamExt, stream::FuturesUnordered};
use grainery::{
    Client,
    grpc::{Peers, Secrets},
    replication::{Replication, ReplicationOptions},
    tree::{Tree, TreeError, TreeOptions, Trees},
};

use crate::cli::{
    Result,
    config::{Config, Tuning},
    error::fail,
};

pub fn replication(config: &Config, secrets: &Secrets) -> Result<Replication> {
    let mut builder = Replication::builder(trees(config)?)
        .peers(config.peers.keys())
        .transport(peers(config, secrets)?)
        .options(|options| config.replication.tune_replication(options));
    for (name, tuning) in config.trees.clone() {
        if is_replicated(&tuning) {
            builder = builder.enrol_with(&name, move |options| tuning.tune_replication(options));
        }
    }
    Ok(builder.build()?)
}

/// Opens the listed trees, and ends only if one was stored in another mode than it is given now.
pub async fn changed_mode(config: &Config, silo: &Client) -> String {
    let open = async |name| (name, async { Tree::open(silo, name)?.stats().await }.await);
    let mut opened: FuturesUnordered<_> =
        config.trees.keys().map(String::as_str).map(open).collect();
    while let Some((name, stats)) = opened.next().await {
        if let Err(TreeError::WrongMode { expected, found }) = stats {
            return format!(
                "the tree `{name}` was written in {found} mode, and cannot change to {expected}; \
                 put its `mode` back, and use a tree of another name"
            );
        }
    }
    std::future::pending().await
}

fn is_replicated(tree: &Tuning) -> bool {
    tree.replicate != Some(false)
}

fn trees(config: &Config) -> Result<Trees> {
    let unlisted = tree_options(config, &Tuning::default(), false);
    unlisted.validate().or_else(|why| fail!("in [replication], {why}"))?;
    let mut trees = Trees::new(&config.site).defaults(unlisted);
    for (name, tuning) in &config.trees {
        let options = tree_options(config, tuning, is_replicated(tuning));
        options.validate().or_else(|why| fail!("for the tree `{name}`, {why}"))?;
        trees = trees.tree(name, options);
    }
    Ok(trees)
}

fn tree_options(config: &Config, own: &Tuning, is_replicated: bool) -> TreeOptions {
    let mut options = TreeOptions::new(own.mode.unwrap_or_default());
    let mut replication = ReplicationOptions::default();
    for tuning in [&config.replication, own] {
        tuning.tune_tree(&mut options);
        tuning.tune_replication(&mut replication);
    }
    // Replication reaps the others, once every site has seen a deletion.
    options.reap_interval = (!is_replicated).then_some(replication.reap_interval);
    options
}

fn peers(config: &Config, secrets: &Secrets) -> Result<Peers> {
    let mut peers = Peers::builder(secrets.clone()).allow_plaintext(config.allow_plaintext);
    if let Some(authority) = config.authority()? {
        peers = peers.trust(authority);
    }
    Ok(config.peers.iter().fold(peers, |peers, (site, url)| peers.peer(site, url)).build()?)
}
