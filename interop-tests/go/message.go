package main

import (
	"encoding/hex"
	"fmt"
	"log"

	"github.com/Azure/go-amqp"
)

// pair is the JSON form of a typed value: an AMQP type name followed by the value.
type pair = []any

type message struct {
	Section       string  `json:"section"`
	Body          pair    `json:"body"`
	Properties    pair    `json:"properties"`
	Annotations   pair    `json:"annotations,omitempty"`
	Durable       bool    `json:"durable"`
	Priority      uint8   `json:"priority"`
	Subject       *string `json:"subject"`
	CorrelationID any     `json:"correlation_id"`
	ReplyTo       *string `json:"reply_to"`
	GroupID       *string `json:"group_id"`
	ContentType   *string `json:"content_type"`
}

func (m message) build() *amqp.Message {
	built := &amqp.Message{
		Header: &amqp.MessageHeader{Durable: m.Durable, Priority: m.Priority},
		Properties: &amqp.MessageProperties{
			Subject:       m.Subject,
			CorrelationID: m.CorrelationID,
			ReplyTo:       m.ReplyTo,
			GroupID:       m.GroupID,
			ContentType:   m.ContentType,
		},
		ApplicationProperties: fromPair(m.Properties).(map[string]any),
		Annotations:           amqp.Annotations{},
	}
	for name, value := range fromPair(m.Annotations).(map[string]any) {
		built.Annotations[name] = value
	}
	switch body := fromPair(m.Body); m.Section {
	case "data":
		built.Data = [][]byte{body.([]byte)}
	case "sequence":
		built.Sequence = [][]any{body.([]any)}
	default:
		built.Value = body
	}
	return built
}

func describe(m *amqp.Message) *message {
	described := &message{Section: "value", Body: toPair(m.Value), Properties: toPair(m.ApplicationProperties)}
	if len(m.Data) == 1 {
		described.Section, described.Body = "data", toPair(m.Data[0])
	}
	if len(m.Sequence) == 1 {
		described.Section, described.Body = "sequence", toPair(m.Sequence[0])
	}
	if h := m.Header; h != nil {
		described.Durable, described.Priority = h.Durable, h.Priority
	}
	if p := m.Properties; p != nil {
		described.Subject, described.CorrelationID = p.Subject, p.CorrelationID
		described.ReplyTo, described.GroupID, described.ContentType = p.ReplyTo, p.GroupID, p.ContentType
	}
	return described
}

func fromPair(p pair) any {
	switch value := p[1]; p[0] {
	case "byte":
		return int8(value.(float64))
	case "short":
		return int16(value.(float64))
	case "int":
		return int32(value.(float64))
	case "long":
		return int64(value.(float64))
	case "float":
		return float32(value.(float64))
	case "binary":
		bytes, err := hex.DecodeString(value.(string))
		if err != nil {
			log.Fatal(err)
		}
		return bytes
	case "list":
		items := []any{}
		for _, item := range value.([]any) {
			items = append(items, fromPair(item.(pair)))
		}
		return items
	case "map":
		entries := map[string]any{}
		for key, item := range value.(map[string]any) {
			entries[key] = fromPair(item.(pair))
		}
		return entries
	default:
		return value
	}
}

var amqpNames = map[string]string{
	"<nil>": "null", "bool": "boolean", "string": "string",
	"int8": "byte", "int16": "short", "int32": "int", "int64": "long",
	"float32": "float", "float64": "double",
}

func toPair(value any) pair {
	switch value := value.(type) {
	case []byte:
		return pair{"binary", hex.EncodeToString(value)}
	case []any:
		items := []pair{}
		for _, item := range value {
			items = append(items, toPair(item))
		}
		return pair{"list", items}
	case map[string]any:
		entries := map[string]pair{}
		for key, item := range value {
			entries[key] = toPair(item)
		}
		return pair{"map", entries}
	default:
		return pair{amqpNames[fmt.Sprintf("%T", value)], value}
	}
}
