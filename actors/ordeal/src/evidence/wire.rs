//! The tap on a node's links to other sites.

use std::sync::Arc;

use async_trait::async_trait;
use futures::StreamExt;
use grainery_replication::{
    Ack, Chunks, Hints, Push, PushTransport, Refusal, ReplicationError, Result, Route,
    SnapshotMetadata, SnapshotRequest, SnapshotTransport, StreamRequest, sim::Link,
};
use grainery_tree::{
    Digests, ExportId, KeyRange,
    model::{Chunk, Records, SiteId},
};

use super::{Cue, Evidence, Fact, Place, Platter};
use crate::{
    coverage::Path,
    scenario::{SITE_NAMES, Scenario},
};

#[derive(Clone)]
pub(crate) struct Wiretap {
    link: Link,
    scenario: Arc<Scenario>,
    evidence: Evidence,
    platters: Arc<[Arc<Platter>]>,
    /// By tree and peer. Each batch in flight holds a clone.
    flights: Arc<[[Arc<()>; SITE_NAMES.len()]]>,
}

impl Wiretap {
    pub fn new(
        link: Link,
        scenario: Arc<Scenario>,
        evidence: Evidence,
        platters: Arc<[Arc<Platter>]>,
    ) -> Self {
        let flights = scenario.trees.iter().map(|_| Default::default()).collect();
        Self { link, scenario, evidence, platters, flights }
    }

    /// The caller's copy of the tree, and the other site's.
    fn ends(&self, route: &Route) -> [Place; 2] {
        let tree = self.scenario.trees.iter().position(|tree| tree.name == route.tree);
        [&route.from, &route.to].map(|name| Place {
            site: SITE_NAMES.iter().position(|site| site == name).expect("a site of the scenario"),
            tree: tree.expect("a tree of the scenario"),
        })
    }

    fn note_ack(&self, ack: &Ack) {
        match ack.refusal {
            Some(Refusal::Gap) => self.evidence.reached(Path::BatchOutOfOrder),
            Some(Refusal::DeadLetter(_)) => self.evidence.reached(Path::DeadLetter),
            Some(Refusal::Bootstrapping) => self.evidence.reached(Path::PushDuringBootstrap),
            _ if ack.hints != Hints::NONE => self.evidence.reached(Path::FlowHint),
            _ => {}
        }
    }

    fn note_chunk(&self, chunk: &Chunk, has_split: bool) {
        let paths = [
            (!chunk.prepared.is_empty(), Path::PreparesExported),
            (!chunk.tail.is_empty(), Path::TailExported),
            (has_split && !chunk.pages.is_empty(), Path::SplitDuringExport),
        ];
        paths.into_iter().filter(|path| path.0).for_each(|path| self.evidence.reached(path.1));
    }
}

#[async_trait]
impl PushTransport for Wiretap {
    async fn push(&self, push: Push) -> Result<Ack> {
        let [sender, receiver] = self.ends(&push.route);
        let flight =
            (!push.is_heartbeat()).then(|| self.flights[sender.tree][receiver.site].clone());
        if let Some(flight) = &flight {
            let records = Records::decode(&push.records).expect("a push can be decoded").frames;
            if records.iter().any(|frame| frame.origin.site != SiteId::of(&push.route.from)) {
                self.evidence.reached(Path::Relay);
            }
            let in_flight = Arc::strong_count(flight) - 1;
            self.evidence.saw(sender, Fact::Pushed { records, in_flight });
        }
        let began = self.evidence.now();
        let ack = self.link.push(push).await?;
        self.evidence.saw_since(began, receiver, Fact::Claimed((&ack.vector).into()));
        self.note_ack(&ack);
        Ok(ack)
    }
}

#[async_trait]
impl SnapshotTransport for Wiretap {
    async fn metadata(&self, request: SnapshotRequest) -> Result<SnapshotMetadata> {
        let (began, [_, source]) = (self.evidence.now(), self.ends(&request.route));
        let metadata = self.link.metadata(request).await?;
        self.evidence.saw_since(began, source, Fact::Claimed((&metadata.export.vector).into()));
        self.platters[source.site].give(Cue::Exporting);
        Ok(metadata)
    }

    async fn stream(&self, request: StreamRequest) -> Result<Chunks> {
        let [receiver, source] = self.ends(&request.snapshot.route);
        if !request.cursor.is_empty() {
            self.evidence.reached(Path::DrainResumed);
        }
        let _draining = self.platters[receiver.site].drains_from(source.site);
        if Arc::strong_count(&self.platters[source.site].drains_from(receiver.site)) > 2 {
            self.evidence.reached(Path::MutualBootstrap);
        }
        let (tap, splits) = (self.clone(), self.platters[source.site].splits());
        let watch = move |chunk: &Result<_>| match chunk {
            Ok(chunk) => {
                let _for_as_long_as_the_stream = &_draining;
                let chunk = Chunk::decode(chunk).expect("a chunk can be decoded");
                tap.note_chunk(&chunk, tap.platters[source.site].splits() > splits);
            }
            Err(ReplicationError::ExportGone) => tap.evidence.reached(Path::ExportGone),
            Err(_) => {}
        };
        Ok(self.link.stream(request).await?.inspect(watch).boxed())
    }

    async fn release(&self, route: Route, export: ExportId) -> Result<()> {
        self.link.release(route, export).await
    }

    async fn digests(&self, route: Route, ranges: Vec<KeyRange>) -> Result<Digests> {
        self.link.digests(route, ranges).await
    }
}
