//! The JSON types of the API for what the router reports, with their OpenAPI schemas.
//!
//! The router computes every value and returns plain snapshots. The types here only give them
//! their names and descriptions in the API. Times are milliseconds since 1970, and sizes are bytes.

/// Defines a JSON type that has the same fields as a type of the router, and the conversion from
/// that type. A field that only one of the two has is a compile error.
///
/// Each field is converted with `Into`, after the expression that follows its `=` if it has one.
macro_rules! view {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident from $source:ident {
            $($(#[$field_attribute:meta])* $field:ident: $type:ty $(= $value:expr)?,)*
        }
    ) => {
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        $(#[$attribute])*
        $visibility struct $name {
            $($(#[$field_attribute])* pub $field: $type,)*
        }

        impl From<ferrymq_router::manage::$source> for $name {
            fn from(source: ferrymq_router::manage::$source) -> Self {
                let ferrymq_router::manage::$source { $($field),* } = source;
                $($(let $field = $value;)?)*
                Self { $($field: $field.into()),* }
            }
        }
    };
}

pub(crate) mod broker;
pub(crate) mod destinations;
pub(crate) mod figures;
pub(crate) mod in_force;
pub(crate) mod lists;
pub(crate) mod messages;
pub(crate) mod schedules;
pub(crate) mod settings;
pub(crate) mod transactions;

#[cfg(test)]
mod tests {
    use utoipa::ToSchema;

    use super::{destinations, figures, messages};
    use crate::selection::SelectionRequest;

    /// Generated clients use these names, so they must not follow the names of the Rust types.
    #[test]
    fn types_with_other_rust_names_keep_their_schema_names() {
        let names = [
            figures::FiguresView::name(),
            figures::CountersView::name(),
            figures::RatesView::name(),
            destinations::ConsumerFiguresView::name(),
            messages::StateView::name(),
            SelectionRequest::name(),
        ];
        assert_eq!(names, ["Figures", "Tally", "Rates", "ConsumerFigures", "Stage", "Choice"]);
    }
}
