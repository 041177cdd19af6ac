//! The authority's errors, in step-ca's format.

use actix_web::{
    HttpResponse, ResponseError,
    http::{StatusCode, header::RETRY_AFTER},
};

use crate::{
    https::{body::BodyError, step::Problem},
    issuance::{ErrorKind, IssuanceError},
    text::message,
};

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("there is no such route")]
    NoRoute,
    #[error("no root has this fingerprint")]
    NoRoot,
    #[error(transparent)]
    Body(#[from] BodyError),
    // serde's own message could quote a token.
    #[error("the body is not a JSON object of strings (line {line}, column {column})")]
    Json { line: usize, column: usize },
    #[error(transparent)]
    Issuance(#[from] IssuanceError),
}

impl ApiError {
    /// A 429 without it is about one credential, and the agent tries its next one at once.
    fn retry_after(&self) -> Option<u64> {
        match self {
            Self::Issuance(error) if error.kind == ErrorKind::Busy => {
                error.retry_after.map(|wait| wait.as_secs() + 1)
            }
            _ => {
                matches!(self.status_code(), StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE)
                    .then_some(1)
            }
        }
    }
}

impl ResponseError for ApiError {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::NoRoute | Self::NoRoot => StatusCode::NOT_FOUND,
            Self::Body(error) => error.status(),
            Self::Json { .. } => StatusCode::BAD_REQUEST,
            Self::Issuance(error) => match error.kind {
                ErrorKind::Malformed => StatusCode::BAD_REQUEST,
                ErrorKind::Unauthenticated => StatusCode::UNAUTHORIZED,
                ErrorKind::Forbidden => StatusCode::FORBIDDEN,
                ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
                ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            },
        }
    }

    fn error_response(&self) -> HttpResponse {
        let status = self.status_code();
        let mut response = HttpResponse::build(status);
        if let Some(seconds) = self.retry_after() {
            response.insert_header((RETRY_AFTER, seconds));
        }
        response.json(Problem { status: status.as_u16(), message: message(self) })
    }
}
