//! Putting trees on a silo.

use std::{collections::BTreeMap, fmt, sync::Arc};

use grainery::{Client, Fault, SiloBuilder};
use grainery_model::{Mode, SiteId};

use crate::{
    Result, TreeError, TreeObserver, TreeOptions,
    leaf::Leaf,
    registry::Registry,
    router::Router,
    wal::{Origins, Unfolded, Wal},
};

/// Chooses the mode of trees that are not listed, for example by a prefix of their names.
pub trait ModeResolver: Send + Sync + 'static {
    /// The tree's mode, or `None` for the default. The answer for a name must never change.
    fn mode(&self, tree: &str) -> Option<Mode>;
}

impl<F: Fn(&str) -> Option<Mode> + Send + Sync + 'static> ModeResolver for F {
    fn mode(&self, tree: &str) -> Option<Mode> {
        self(tree)
    }
}

/// A site's name and the settings of its trees. Install the same value on every node of the site.
#[derive(Clone)]
pub struct Trees(Arc<Settings>);

#[derive(Clone, Default)]
struct Settings {
    site: String,
    defaults: TreeOptions,
    listed: BTreeMap<String, TreeOptions>,
    resolver: Option<Arc<dyn ModeResolver>>,
    observers: Vec<Arc<dyn TreeObserver>>,
}

impl Trees {
    /// The trees of the site with this name, which no other site may share.
    pub fn new(site: impl Into<String>) -> Self {
        Self(Arc::new(Settings { site: site.into(), ..Settings::default() }))
    }

    /// Sets the options of trees that are not listed.
    pub fn defaults(mut self, options: TreeOptions) -> Self {
        Arc::make_mut(&mut self.0).defaults = options;
        self
    }

    /// Lists a tree with options of its own.
    pub fn tree(mut self, name: impl Into<String>, options: TreeOptions) -> Self {
        Arc::make_mut(&mut self.0).listed.insert(name.into(), options);
        self
    }

    /// Sets what chooses the mode of trees that are not listed.
    pub fn resolver(mut self, resolver: Arc<dyn ModeResolver>) -> Self {
        Arc::make_mut(&mut self.0).resolver = Some(resolver);
        self
    }

    /// Adds an observer of every tree's changes.
    pub fn observer(mut self, observer: Arc<dyn TreeObserver>) -> Self {
        Arc::make_mut(&mut self.0).observers.push(observer);
        self
    }

    /// Registers the trees' grains, and this value as a service.
    pub fn install(&self, silo: SiloBuilder) -> SiloBuilder {
        let silo = silo.grain::<Router>().grain::<Wal>().grain::<Leaf>().grain::<Registry>();
        silo.service(self.clone())
            .service_with(|_| Origins::default())
            .service_with(|_| Unfolded::default())
    }

    /// The site's name.
    pub fn site(&self) -> &str {
        &self.0.site
    }

    /// The site's id, as origins hold it.
    pub fn site_id(&self) -> SiteId {
        SiteId::of(self.site())
    }

    /// The options in force for a tree.
    pub fn options(&self, tree: &str) -> TreeOptions {
        let Settings { defaults, listed, resolver, .. } = &*self.0;
        listed.get(tree).cloned().unwrap_or_else(|| {
            let mode = resolver.as_ref().and_then(|resolver| resolver.mode(tree));
            TreeOptions { mode: mode.unwrap_or(defaults.mode), ..defaults.clone() }
        })
    }

    pub(crate) fn observers(&self) -> &[Arc<dyn TreeObserver>] {
        &self.0.observers
    }

    pub(crate) fn of(client: &Client) -> Result<Self> {
        let missing = "this node has no trees; build it with `Trees::install`";
        client.service().ok_or_else(|| match client.has_stopped() {
            true => TreeError::Unavailable(Fault::Stopped),
            false => TreeError::Invalid(missing.into()),
        })
    }
}

impl fmt::Debug for Trees {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { site, listed, .. } = &*self.0;
        f.debug_struct("Trees").field("site", site).field("listed", listed).finish_non_exhaustive()
    }
}
