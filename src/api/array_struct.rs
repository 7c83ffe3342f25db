//! Structs that have named fields in Rust and are arrays in JSON.

/// Declares a struct that is sent as an array of its fields, in their order.
macro_rules! array_struct {
    (
        #[doc = $doc:literal]
        $(#[$attribute:meta])*
        pub struct $name:ident { $($(#[$field_attribute:meta])* pub $field:ident: $type:ty,)+ }
    ) => {
        #[doc = $doc]
        $(#[$attribute])*
        pub struct $name { $($(#[$field_attribute])* pub $field: $type,)+ }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, out: S) -> std::result::Result<S::Ok, S::Error> {
                serde::Serialize::serialize(&($(&self.$field,)+), out)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> std::result::Result<Self, D::Error> {
                let ($($field,)+) = serde::Deserialize::deserialize(input)?;
                Ok(Self { $($field,)+ })
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
                let mut schema = <($($type,)+) as schemars::JsonSchema>::json_schema(generator);
                let fields = [$(stringify!($field)),+].join(", ");
                schema.insert("description".to_owned(), format!("{} The array holds: {fields}.", $doc.trim()).into());
                schema
            }
        }
    };
}
pub(crate) use array_struct;
