//! The standard health service. A site serves until it is drained or its node ends.

use async_trait::async_trait;
use futures::{StreamExt, stream};
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus,
    health_server::Health,
};

use super::{Items, Reply};
use crate::grpc::proto::{
    admin_server,
    lattice::{lattice_remote_snapshot_server, lattice_replication_server},
    trees_server,
};

/// The empty name stands for the whole server.
const SERVICES: [&str; 5] = [
    "",
    trees_server::SERVICE_NAME,
    admin_server::SERVICE_NAME,
    lattice_replication_server::SERVICE_NAME,
    lattice_remote_snapshot_server::SERVICE_NAME,
];

pub(super) struct HealthService(pub CancellationToken);

impl HealthService {
    fn status(&self, request: &Request<HealthCheckRequest>) -> ServingStatus {
        match (SERVICES.contains(&request.get_ref().service.as_str()), self.0.is_cancelled()) {
            (false, _) => ServingStatus::ServiceUnknown,
            (true, false) => ServingStatus::Serving,
            (true, true) => ServingStatus::NotServing,
        }
    }
}

#[async_trait]
impl Health for HealthService {
    type WatchStream = Items<HealthCheckResponse>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Reply<HealthCheckResponse> {
        match self.status(&request) {
            ServingStatus::ServiceUnknown => Err(Status::not_found("there is no such service")),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    /// It ends as the site stops, because a graceful shutdown waits for it.
    async fn watch(&self, request: Request<HealthCheckRequest>) -> Reply<Self::WatchStream> {
        let last =
            stream::once(self.0.clone().cancelled_owned()).map(|()| ServingStatus::NotServing);
        let statuses = stream::iter([self.status(&request)]).chain(last);
        Ok(Response::new(
            statuses.map(|status| Ok(HealthCheckResponse { status: status.into() })).boxed(),
        ))
    }
}
