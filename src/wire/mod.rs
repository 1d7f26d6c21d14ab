//! The protocols that games and matchmakers speak: the messages of `proto/`, and their JSON and REST forms.

pub mod json;
pub mod rest;

/// The most bytes in one request, over gRPC or REST.
pub const MAX_MESSAGE: usize = 512 * 1024;

#[allow(clippy::pedantic, clippy::allow_attributes, reason = "generated")]
pub mod agones {
    tonic::include_proto!("agones.dev.sdk");

    pub mod beta {
        tonic::include_proto!("agones.dev.sdk.beta");
    }
}

#[allow(clippy::pedantic, clippy::allow_attributes, reason = "generated")]
pub mod allocation {
    tonic::include_proto!("allocation");
}

#[allow(clippy::pedantic, clippy::allow_attributes, reason = "generated")]
pub mod carrier {
    tonic::include_proto!("carrier.dev.sdk");
}
