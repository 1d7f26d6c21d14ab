//! Messages as JSON, the way that grpc-gateway writes and reads them. Unity throws on any other form.

use std::sync::LazyLock;

use prost::{Message, Name};
use prost_reflect::{
    DescriptorPool, DeserializeOptions, DynamicMessage, FieldDescriptor, Kind, MessageDescriptor, SerializeOptions,
};
use serde_json::Value;
use tonic::Status;

fn descriptor<M: Name>() -> Result<MessageDescriptor, Status> {
    static POOL: LazyLock<Option<DescriptorPool>> = LazyLock::new(|| {
        DescriptorPool::decode(include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin")).as_slice()).ok()
    });
    POOL.as_ref()
        .and_then(|pool| pool.get_message_by_name(&M::full_name()))
        .ok_or_else(|| Status::internal("no descriptor"))
}

fn internal(error: impl std::fmt::Display) -> Status {
    Status::internal(error.to_string())
}

/// Every field is written. Agones spells keys as its protos do, and Carrier in camel case.
pub fn write<M: Message + Name>(message: &M) -> Result<Value, Status> {
    let (descriptor, as_in_proto) = (descriptor::<M>()?, !M::PACKAGE.starts_with("carrier"));
    let mut dynamic = DynamicMessage::new(descriptor.clone());
    dynamic.transcode_from(message).map_err(internal)?;
    let options = SerializeOptions::new().skip_default_fields(false).use_proto_field_name(as_in_proto);
    let mut json = dynamic.serialize_with_options(serde_json::value::Serializer, &options).map_err(internal)?;
    visit(&mut json, &descriptor, &mut |fields, field| {
        fields.entry(if as_in_proto { field.name() } else { field.json_name() }).or_insert(Value::Null);
        Ok(())
    })?;
    Ok(json)
}

/// An empty body is an empty object.
pub fn parse(body: &[u8]) -> Result<Value, Status> {
    let body = if body.trim_ascii().is_empty() { b"{}" } else { body };
    serde_json::from_slice(body).map_err(|error| Status::invalid_argument(format!("the body is not JSON: {error}")))
}

/// Unknown keys are dropped. An enum's name may be in any case, but must exist: dropping it would select another.
pub fn read<M: Message + Name + Default>(mut json: Value) -> Result<M, Status> {
    let descriptor = descriptor::<M>()?;
    visit(&mut json, &descriptor, &mut |fields, field| {
        if let (Kind::Enum(choices), Some(Value::String(given))) = (field.kind(), fields.get_mut(field.name())) {
            let choice = choices.values().find(|choice| choice.name().eq_ignore_ascii_case(given));
            let unknown = || Status::invalid_argument(format!("{}: {given:?} is not one of its values", field.name()));
            *given = choice.ok_or_else(unknown)?.name().into();
        }
        Ok(())
    })?;
    let mut track = serde_path_to_error::Track::new();
    let tracked = serde_path_to_error::Deserializer::new(json, &mut track);
    let dynamic = DynamicMessage::deserialize_with_options(
        descriptor,
        tracked,
        &DeserializeOptions::new().deny_unknown_fields(false),
    );
    dynamic
        .map_err(|error| Status::invalid_argument(format!("{}: {error}", track.path())))?
        .transcode_to()
        .map_err(internal)
}

type Fields = serde_json::Map<String, Value>;

/// Calls `each` for every field of every message in `json`, whether the field is present or not.
fn visit(
    json: &mut Value,
    message: &MessageDescriptor,
    each: &mut impl FnMut(&mut Fields, &FieldDescriptor) -> Result<(), Status>,
) -> Result<(), Status> {
    let Value::Object(fields) = json else { return Ok(()) };
    for field in message.fields() {
        each(fields, &field)?;
        let key = if fields.contains_key(field.name()) { field.name() } else { field.json_name() };
        let (Kind::Message(inner), Some(value)) = (field.kind(), fields.get_mut(key)) else { continue };
        match value {
            Value::Array(items) => items.iter_mut().try_for_each(|item| visit(item, &inner, each))?,
            Value::Object(entries) if field.is_map() => {
                if let Kind::Message(inner) = inner.map_entry_value_field().kind() {
                    entries.values_mut().try_for_each(|entry| visit(entry, &inner, each))?;
                }
            }
            _ => visit(value, &inner, each)?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::wire::{agones::beta::CounterUpdateRequest, allocation::AllocationRequest};

    #[test]
    fn integers_come_quoted_or_bare_and_go_out_quoted() {
        let request: CounterUpdateRequest = read(json!({"count": 3, "countDiff": "-2", "unknown": 1})).unwrap();
        assert_eq!(write(&request).unwrap(), json!({"name": "", "count": "3", "capacity": null, "countDiff": "-2"}));
    }

    #[test]
    fn an_enum_is_a_number_or_a_name_that_exists() {
        let state =
            |state: Value| read::<AllocationRequest>(json!({"gameServerSelectors": [{"gameServerState": state}]}));
        for spelling in [json!("ALLOCATED"), json!("Allocated"), json!(1)] {
            assert_eq!(state(spelling).unwrap().game_server_selectors[0].game_server_state, 1);
        }
        assert_eq!(state(json!("Busy")).unwrap_err().message(), r#"gameServerState: "Busy" is not one of its values"#);
    }

    #[test]
    fn a_value_of_the_wrong_type_is_named() {
        let refusal = read::<AllocationRequest>(json!({"counters": {"rooms": {"amount": "many"}}})).unwrap_err();
        assert!(refusal.message().starts_with("counters.rooms.amount: "), "{refusal}");
    }
}
