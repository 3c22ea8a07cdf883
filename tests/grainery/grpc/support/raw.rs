//! Calls and answers as bytes, with none of the generated code.

use std::{convert::Infallible, sync::Arc};

use bytes::{Buf, BufMut, Bytes};
use futures::{FutureExt, future::BoxFuture, stream};
use prost::Message;
use prost_types::FileDescriptorProto;
use tonic::{
    Request, Response, Status,
    body::Body,
    codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder},
    transport::{Channel, Server, server::TcpIncoming},
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, ServerReflectionResponse, server_reflection_request::MessageRequest,
    server_reflection_response::MessageResponse,
};
use tower::service_fn;

use super::{SECRET, listen};

pub type Headers<'a> = &'a [(&'static str, &'a str)];

pub const AUTHORIZATION: &str = "authorization";
pub const SECRET_HEADER: &str = "x-lattice-replication-secret";
pub const ORIGIN_HEADER: &str = "x-lattice-replication-origin";
pub const AS_CLIENT: Headers = &[(AUTHORIZATION, "Bearer the-client-token")];
pub const AS_PEER: Headers = &[(SECRET_HEADER, SECRET), (ORIGIN_HEADER, "b")];
pub const PUSH: &str = "/orleans.lattice.replication.LatticeReplication/Push";

#[derive(Clone)]
pub struct Raw(Channel);

#[derive(Debug)]
pub struct Rpc {
    pub path: String,
    /// Whether the client streams, and whether the server does.
    pub shape: (bool, bool),
}

pub fn is_for_peers(path: &str) -> bool {
    path.starts_with("/orleans.")
}

pub fn credentials(path: &str) -> Headers<'static> {
    if is_for_peers(path) { AS_PEER } else { AS_CLIENT }
}

impl Raw {
    pub async fn open(url: &str) -> Self {
        Self(Channel::from_shared(url.to_owned()).unwrap().connect().await.unwrap())
    }

    /// Sends one message and reads the first of the answer. Every shape of RPC can be called so.
    pub async fn call(
        &self,
        path: &str,
        headers: Headers<'_>,
        message: impl Into<Bytes>,
    ) -> Result<Bytes, Status> {
        let mut request = Request::new(stream::iter([message.into()]));
        for (name, value) in headers {
            request.metadata_mut().insert(*name, value.parse().unwrap());
        }
        let mut client = tonic::client::Grpc::new(self.0.clone());
        client.ready().await.unwrap();
        let answer = client.streaming(request, path.parse().unwrap(), Unchanged).await?;
        Ok(answer.into_inner().message().await?.unwrap_or_default())
    }

    /// Every RPC that the server says it has.
    pub async fn rpcs(&self) -> Vec<Rpc> {
        let list = self.reflect(MessageRequest::ListServices(String::new())).await;
        let MessageResponse::ListServicesResponse(list) = list else { panic!("{list:?}") };
        let mut rpcs = Vec::new();
        for name in list.service.into_iter().map(|service| service.name) {
            let found = self.reflect(MessageRequest::FileContainingSymbol(name.clone())).await;
            let MessageResponse::FileDescriptorResponse(found) = found else { panic!("{found:?}") };
            let file = FileDescriptorProto::decode(&*found.file_descriptor_proto[0]).unwrap();
            let service = file.service.iter().find(|service| name.ends_with(service.name()));
            rpcs.extend(service.unwrap().method.iter().map(|method| Rpc {
                path: format!("/{name}/{}", method.name()),
                shape: (method.client_streaming(), method.server_streaming()),
            }));
        }
        rpcs
    }

    async fn reflect(&self, request: MessageRequest) -> MessageResponse {
        let request =
            ServerReflectionRequest { host: String::new(), message_request: Some(request) };
        let path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
        let answer = self.call(path, AS_CLIENT, request.encode_to_vec()).await.unwrap();
        ServerReflectionResponse::decode(answer).unwrap().message_response.unwrap()
    }
}

type Answer = BoxFuture<'static, Result<Bytes, Status>>;

/// Starts a server that answers each path and message with one message, and gives its URL.
pub async fn impostor<F>(
    answer: impl Fn(String, Request<Bytes>) -> F + Send + Sync + 'static,
) -> String
where
    F: Future<Output = Result<Bytes, Status>> + Send + 'static,
{
    serve(Arc::new(move |path, request| answer(path, request).boxed())).await
}

/// Starts a server that opens every stream and then ends it with this status, and gives its URL.
pub async fn mute(ending: Option<Status>) -> String {
    let (listener, url) = listen().await;
    let service = service_fn(move |request: http::Request<Body>| {
        let ending = ending.clone();
        let stream = service_fn(move |_| {
            let answers = futures::stream::iter(ending.clone().map(Err::<Bytes, _>));
            std::future::ready(Ok(Response::new(answers)))
        });
        async move {
            Ok::<_, Infallible>(
                tonic::server::Grpc::new(Unchanged).streaming(stream, request).await,
            )
        }
    });
    tokio::spawn(Server::builder().serve_with_incoming(service, TcpIncoming::from(listener)));
    url
}

async fn serve(answer: Arc<dyn Fn(String, Request<Bytes>) -> Answer + Send + Sync>) -> String {
    let (listener, url) = listen().await;
    let service = service_fn(move |request: http::Request<Body>| {
        let (path, answer) = (request.uri().path().to_owned(), answer.clone());
        let unary = service_fn(move |request| {
            answer(path.clone(), request).map(|answer| answer.map(Response::new))
        });
        async move {
            Ok::<_, Infallible>(tonic::server::Grpc::new(Unchanged).unary(unary, request).await)
        }
    });
    let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
    tokio::spawn(Server::builder().serve_with_incoming(service, incoming));
    url
}

struct Unchanged;

impl Codec for Unchanged {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Unchanged {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put(item);
        Ok(())
    }
}

impl Decoder for Unchanged {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
