// Command driver runs go-amqp for the tests. harness/drivers.py describes the requests.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/Azure/go-amqp"
)

type request struct {
	Op       string
	Port     int
	User     string
	Password string
	CA       string
	Address  string
	Message  message
}

type response struct {
	Message *message `json:"message,omitempty"`
	Error   string   `json:"error,omitempty"`
}

func main() {
	requests, responses := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for requests.More() {
		var next request
		if err := requests.Decode(&next); err != nil {
			log.Fatal(err)
		}
		received, err := serve(next)
		reply := response{Message: received}
		if err != nil {
			reply.Error = err.Error()
		}
		if err := responses.Encode(reply); err != nil {
			log.Fatal(err)
		}
	}
}

func serve(r request) (*message, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	connection, err := dial(ctx, r)
	if err != nil {
		return nil, err
	}
	defer connection.Close()
	session, err := connection.NewSession(ctx, nil)
	if err != nil {
		return nil, err
	}
	if r.Op == "send" {
		return nil, send(ctx, session, r)
	}
	return receive(ctx, session, r)
}

func dial(ctx context.Context, r request) (*amqp.Conn, error) {
	scheme, options := "amqp", amqp.ConnOptions{}
	if r.User != "" {
		options.SASLType = amqp.SASLTypePlain(r.User, r.Password)
	}
	if r.CA != "" {
		authority, err := os.ReadFile(r.CA)
		if err != nil {
			return nil, err
		}
		scheme, options.TLSConfig = "amqps", &tls.Config{RootCAs: x509.NewCertPool()}
		options.TLSConfig.RootCAs.AppendCertsFromPEM(authority)
	}
	return amqp.Dial(ctx, fmt.Sprintf("%s://127.0.0.1:%d", scheme, r.Port), &options)
}

func send(ctx context.Context, session *amqp.Session, r request) error {
	sender, err := session.NewSender(ctx, r.Address, nil)
	if err != nil {
		return err
	}
	if err := sender.Send(ctx, r.Message.build(), nil); err != nil {
		return err
	}
	return sender.Close(ctx)
}

func receive(ctx context.Context, session *amqp.Session, r request) (*message, error) {
	receiver, err := session.NewReceiver(ctx, r.Address, nil)
	if err != nil {
		return nil, err
	}
	received, err := receiver.Receive(ctx, nil)
	if err != nil {
		return nil, err
	}
	if err := receiver.AcceptMessage(ctx, received); err != nil {
		return nil, err
	}
	return describe(received), receiver.Close(ctx)
}
