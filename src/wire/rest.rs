//! The REST side of a gRPC service: bodies, replies and errors.

use axum::{
    Json, Router,
    body::{Bytes, to_bytes},
    extract::{FromRequest, Request},
    response::{IntoResponse, Response},
};
use http::StatusCode;
use prost::{Message, Name};
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::{MAX_MESSAGE, json};

/// A gRPC status as an HTTP reply.
pub struct Refusal(pub Status);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl Refusal {
    pub fn body(&self) -> Value {
        json!({"code": i32::from(self.0.code()), "message": self.0.message(), "details": []})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange => StatusCode::BAD_REQUEST,
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::PermissionDenied => StatusCode::FORBIDDEN,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::AlreadyExists | Code::Aborted => StatusCode::CONFLICT,
            Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
            Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
            Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(self.body())).into_response()
    }
}

/// A request's bytes, whatever its Content-Type says.
pub struct RawBody(pub Bytes);

impl<S: Sync> FromRequest<S> for RawBody {
    type Rejection = Refusal;

    async fn from_request(request: Request, _: &S) -> Result<Self, Refusal> {
        let too_large = |_| Status::out_of_range(format!("the body is cut short, or larger than {MAX_MESSAGE} bytes"));
        Ok(Self(to_bytes(request.into_body(), MAX_MESSAGE).await.map_err(too_large)?))
    }
}

/// A request's message.
pub struct Body<M>(pub M);

impl<S: Sync, M: Message + Name + Default> FromRequest<S> for Body<M> {
    type Rejection = Refusal;

    async fn from_request(request: Request, state: &S) -> Result<Self, Refusal> {
        let RawBody(bytes) = RawBody::from_request(request, state).await?;
        Ok(Self(json::read(json::parse(&bytes)?)?))
    }
}

pub type Reply = Result<Json<Value>, Refusal>;

pub fn reply<M: Message + Name>(outcome: Result<tonic::Response<M>, Status>) -> Reply {
    Ok(Json(json::write(outcome?.get_ref())?))
}

/// Answers unknown paths and methods in the same form as every other error.
pub fn with_fallbacks<S: Clone + Send + Sync + 'static>(router: Router<S>) -> Router<S> {
    router
        .fallback(async || Refusal(Status::not_found("no such path")))
        .method_not_allowed_fallback(async || Refusal(Status::unimplemented("this path takes another method")))
}
